"""How many models run on built-in layers, judged as `inspan doctor` does, from configs alone.

python -m benchmarks.native_models FOLDER    # which has a folder with a config.json for each
"""

import argparse
from pathlib import Path

from inspan.core.errors import InspanError
from inspan.core.settings import Settings
from inspan.front.model.served_model import spec_of_config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    models = sorted(config.parent for config in root.rglob("config.json"))
    if not models:
        parser.error(f"there is no config.json under {root}")
    native = 0
    for model in models:
        try:
            spec_of_config(Settings(model=str(model), model_impl="vllm"), model)
            native += 1
        except InspanError as error:
            print(f"{model.name}: {error.seen}")
    print(f"{native} of {len(models)} are native.")


if __name__ == "__main__":
    main()
