"""What differential privacy costs in accuracy: agnews, 8,000 rows on ten devices, and 64 labels."""

from benchmarks.frame import Bench, main, percent, print_table

_EPSILONS = (1, 3, 8)
_SEEDS = 5


def epsilons(bench: Bench) -> None:
    bench, rows = bench.cut("agnews", 8064, 1000), []

    def runs(name: str, *settings: str) -> list[dict]:
        return bench.over_seeds(f"privacy-{name}", "light/agnews", settings, _SEEDS)

    for place, pod in ("server", 3), ("devices", 3), ("server", 10):
        labels = f"split.labels_at={place}"
        columns = [
            runs(f"{place}-{pod}-{each}", labels, f"privacy.min_pod={pod}", f"privacy.epsilon={each}")
            for each in _EPSILONS
        ]
        columns.append(runs(place, labels))
        alone = percent(columns[1], "gold_only_accuracy")
        rows.append([f"At the {place}", pod, alone, *(percent(each, "accuracy") for each in columns)])
    header = ["Labels", "`min_pod`", "The server's alone", *(f"ε = {each}" for each in _EPSILONS), "No noise"]
    print_table(header, rows)


if __name__ == "__main__":
    main(__doc__, {"epsilons": epsilons})
