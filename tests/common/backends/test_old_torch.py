"""The kit for a TX2 has torch 2.5.1, so code that a device runs must use nothing newer."""

import re

from helpers import ROOT

# The public names that torch 2.13 has and 2.5.1 lacks, bar those for hardware that no board has.
NEWER = """
accelerator AcceleratorError clip_grads_with_norm_ const_data_ptr debug_unwrap device_memory_used
enforce_grad_layout_policy get_capabilities get_per_process_memory_fraction get_total_norm grad_dtype
grouped_mm hash_tensor host_memory_stats is_tf32_supported linear_cross_entropy LinearCrossEntropyLoss Muon
rearrange scaled_mm swap_in_optimizer_params_and_state sym_sum thread_safe_generator
"""


def test_a_device_needs_no_newer_torch():
    newer = re.compile(rf"(?:\.|import )({'|'.join(NEWER.split())})\b")
    files = [file for folder in ("client", "common", "deploy") for file in (ROOT / folder).rglob("*.py")]
    assert files and not [
        (file.name, name) for file in files for name in newer.findall(file.read_text("utf-8"))
    ]
