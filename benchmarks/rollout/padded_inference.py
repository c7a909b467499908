"""Runs a Python script in which every inference of ACT takes at least a given time, as a larger model's would.

Arguments: the time in milliseconds, a file that receives each inference's actual time, the script and its arguments.

The backbone's channels that are zero are skipped. This changes no output, and leaves CPU time for parallel conditions.
"""

import runpy
import sys
import time
from pathlib import Path

from lerobot.policies.act.modeling_act import ACT

from benchmarks.rollout.narrow_backbone import copy_weights, narrow_backbone


def main():
    _, duration_ms, log_path, *sys.argv = sys.argv
    forward, is_narrow = ACT.forward, False
    with Path(log_path).open("w", buffering=1) as log_file:

        def forward_with_padding(model, batch):
            nonlocal is_narrow
            if not is_narrow:
                stock_weights, is_narrow = model.state_dict(), True
                narrow_backbone(model)
                copy_weights(stock_weights, model)
            start_s = time.monotonic()
            actions, latent_parameters = forward(model, batch)
            # Waits for the GPU.
            actions.cpu()
            time.sleep(max(start_s + float(duration_ms) / 1000 - time.monotonic(), 0))
            print(f"{1000 * (time.monotonic() - start_s):.1f}", file=log_file)
            return actions, latent_parameters

        ACT.forward = forward_with_padding
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
