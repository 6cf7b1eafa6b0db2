"""Runs the GPU tests, benchmarks and profiles. It uses seeded weights and downloads nothing.

pip install --no-deps moshi einops
PYTHONPATH=. python benchmarks/gpu.py [STAGE ...] [--output DIRECTORY]

Each stage has its own process and time limit, so one failure hides nothing else. The limits add up
to under 8 minutes. `--device cpu --tiny` rehearses the stages without a GPU.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
TIME_LIMITS = {
    "prepare": 40,
    "tests": 70,
    "mimi": 40,
    "stream": 35,
    "rubato": 35,
    "pool": 60,
    "vocoder": 20,
    "corpus": 35,
    "codec-training": 45,
    "profile": 35,
    "compile": 60,
}
"""In seconds. `prepare` writes the seeded models, and always runs."""


def build_command(stage: str, models_directory: str, options: argparse.Namespace) -> list[str]:
    if stage == "tests":
        return [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/runtime/test_cuda.py"]
    command = [sys.executable, "benchmarks/gpu_stages.py", stage, models_directory, options.device]
    if stage == "codec-training":
        command = [sys.executable, "benchmarks/codec_training_speed.py", "--device", options.device]
    return [*command, "--tiny"] if options.tiny else command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"default: {' '.join(TIME_LIMITS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="use small models and inputs")
    parser.add_argument("--output", type=Path, help="a directory for gpu.log")
    options = parser.parse_args()
    if unknown := set(options.stages) - TIME_LIMITS.keys():
        parser.error(f"unknown stages: {', '.join(unknown)}")
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
    statuses = {}
    with tempfile.TemporaryDirectory() as models_directory:
        for stage in dict.fromkeys(["prepare", *(options.stages or TIME_LIMITS)]):
            start = time.monotonic()
            with subprocess.Popen(
                build_command(stage, models_directory, options),
                cwd=REPOSITORY_ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            ) as process:
                try:
                    output, _ = process.communicate(timeout=TIME_LIMITS[stage])
                except subprocess.TimeoutExpired:
                    process.kill()
                    output = f"{process.communicate()[0]}\ntimed out"
            statuses[stage] = process.returncode
            elapsed = time.monotonic() - start
            section = f"## {stage}: status {process.returncode} in {elapsed:.0f} s\n{output}\n"
            print(section, flush=True)
            if options.output:
                with (options.output / "gpu.log").open("a", encoding="utf-8") as log:
                    log.write(section)
    if failed := [stage for stage, status in statuses.items() if status]:
        sys.exit(f"failed, or did not meet a target: {', '.join(failed)}")


if __name__ == "__main__":
    main()
