from fewfed.client.meters.meter import Meter, PeakMemory


def test_an_inner_phase_is_not_charged_to_the_outer(tmp_path):
    now = [0]
    meter = Meter(lambda: now[0] * 100, PeakMemory(tmp_path), lambda: now[0], lambda: now[0] / 2)

    def spend(seconds, peak_kb):
        now[0] += seconds
        (tmp_path / "status").write_text(f"VmRSS:\t1 kB\nVmHWM:\t  {peak_kb} kB\n")

    with meter.phase("train"):
        spend(1, 5)
        with meter.phase("first_pass"):
            spend(10, 7)
        spend(3, 2)
    assert meter.phases == {
        "train": {"time_s": 4, "cpu_s": 2, "flops": 400, "peak_rss_bytes": 5 * 1024},
        "first_pass": {"time_s": 10, "cpu_s": 5, "flops": 1000, "peak_rss_bytes": 7 * 1024},
    }


def test_unreadable_memory_is_unknown(tmp_path):
    assert PeakMemory(tmp_path).take_bytes() is None
