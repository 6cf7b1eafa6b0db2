"""Fine-tune a Hugging Face language model for text-to-speech, on a corpus from `rubato tokenize`.

python lm/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct tokens/ my-lm/

Run it again to resume. For several GPUs, launch it with `torchrun --nproc-per-node N`.
Copy it to adapt it; `rubato train lm` runs the same code, with every option.
"""

import argparse
import sys

from rubato_sdk import RubatoError
from rubato_sdk.cli.train_options import print_training_result, show_training_progress
from rubato_sdk.training.lm.options import LanguageModelOptions


class HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Keeps the description's line breaks, and shows the defaults."""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=HelpFormatter)
    add_argument = parser.add_argument
    add_argument("base_model", help="a hub id or a directory")
    add_argument("corpus", help="the output of `rubato tokenize`, with text")
    add_argument("output", help="the directory for the model and its checkpoints")
    add_argument("--layout", default="flat", help="flat, or stacked for one step per event")
    add_argument("--lora-rank", type=int, help="train LoRA adapters; None trains all weights")
    add_argument(
        "--depth", type=int, help="codes in each event; None for the base's or the corpus's"
    )
    add_argument("--context", type=int, default=2048, help="the maximum sequence length")
    add_argument("--prompt-seconds", type=float, default=0, help="the length of voice prompts")
    add_argument(
        "--global-speakers",
        action="store_true",
        help="a label such as SPEAKER_00 identifies the same speaker in all recordings",
    )
    add_argument(
        "--length-share",
        type=float,
        default=0.5,
        help="the fraction of examples with a length prefix",
    )
    add_argument("--rows", type=int, default=4, help="a device's batch has rows * context tokens")
    add_argument("--epochs", type=float, default=3, help="passes over the corpus")
    add_argument("--steps", type=int, default=-1, help="optimizer steps; overrides --epochs")
    add_argument(
        "--learning-rate",
        type=float,
        help="the peak learning rate; None chooses it by the model's hidden size",
    )
    add_argument("--save-steps", type=int, default=500, help="steps between checkpoints")
    add_argument("--bf16", action="store_true", help="use mixed precision")
    return parser


def run_recipe(arguments: argparse.Namespace) -> None:
    from rubato_sdk.training.lm.train import prepare_training

    options = LanguageModelOptions(
        layout=arguments.layout,
        lora_rank=arguments.lora_rank,
        depth=arguments.depth,
        context=arguments.context,
        prompt_seconds=arguments.prompt_seconds,
        length_share=arguments.length_share,
        global_speakers=arguments.global_speakers,
        steps=arguments.steps if arguments.steps > 0 else None,
        epochs=None if arguments.steps > 0 else arguments.epochs,
        learning_rate=arguments.learning_rate,
        batch_tokens=arguments.rows * arguments.context,
        micro_batches=arguments.rows,
        bfloat16=arguments.bf16,
        save_every=arguments.save_steps,
    )
    run = prepare_training(arguments.base_model, arguments.corpus, arguments.output, options)
    with show_training_progress(run.steps) as on_step:
        result = run.train(on_step=on_step)
    print_training_result(result, arguments.output, as_json=False)


def main() -> None:
    try:
        run_recipe(build_parser().parse_args())
    except (OSError, RubatoError) as error:
        sys.exit(f"finetune: {error}")
    except KeyboardInterrupt:
        sys.exit("finetune: interrupted")


if __name__ == "__main__":
    main()
