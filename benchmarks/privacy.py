"""What differential privacy costs in accuracy: agnews, 8,000 rows on ten devices, and 64 labels."""

from benchmarks.frame import Bench, main, percent, print_table

_EPSILONS = (1, 3, 8)


def epsilons(bench: Bench) -> None:
    bench, rows = bench.cut("agnews", 8064, 1000), []
    for place in "server", "devices":
        settings = [f"split.labels_at={place}"]
        runs = [
            bench.over_seeds(
                f"privacy-{place}-{each}", "light/agnews", [*settings, f"privacy.epsilon={each}"], 5
            )
            for each in _EPSILONS
        ]
        runs.append(bench.over_seeds(f"privacy-{place}", "light/agnews", settings, 5))
        alone = percent(runs[1], "gold_only_accuracy")
        rows.append([f"At the {place}", alone, *(percent(each, "accuracy") for each in runs)])
    print_table(["Labels", "The server's alone", *(f"ε = {each}" for each in _EPSILONS), "No noise"], rows)


if __name__ == "__main__":
    main(__doc__, {"epsilons": epsilons})
