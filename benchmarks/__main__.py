"""Run every benchmark at its default size, each in a process of its own.

python -m benchmarks [NAME...]
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import LEROBOT_PYTHON, REPOSITORY


def main():
    directory = Path(__file__).parent
    scripts = {path.stem: path for path in directory.glob("[a-z]*.py")}
    scripts |= {path.parent.name: path for path in directory.glob("*/__main__.py")}
    # The other modules are workloads and the programs that benchmarks start.
    known = sorted(name for name, path in scripts.items() if f"python -m benchmarks.{name}" in path.read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; by default all")
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    failed = []
    for name in names:
        print(f"## {name}\n", flush=True)
        python = LEROBOT_PYTHON if name == "rollout" and LEROBOT_PYTHON.exists() else sys.executable
        if subprocess.run([python, "-m", f"benchmarks.{name}"], cwd=REPOSITORY).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
