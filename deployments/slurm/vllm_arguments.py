"""Prints what train.sh needs to start vLLM for a config, with a line for each word.

The first is the folder of the middleware that demands a key. The rest are arguments of `vllm serve`.
"""

import sys
from importlib.resources import files

from seatrial.base.errors import SeatrialError
from seatrial.config import Config, load_config
from seatrial.trainer.backends.vllm.launching.command import LORA_RANKS

_ALWAYS = (
    "--logprobs-mode=processed_logprobs",
    "--generation-config=vllm",
    "--middleware=seatrial_key.RequireKey",
    "--enable-prefix-caching",
    "--disable-uvicorn-access-log",
    "--language-model-only",
    "--max-num-seqs=256",
    "--hf-overrides.head_dtype=float32",
)
"""docs/vllm.md gives the reasons."""


def vllm_arguments(config: Config) -> list[str]:
    words = [config.model.name, *_ALWAYS]
    if config.model.revision:
        words += ["--revision", config.model.revision]
    if config.rollout.max_context:
        words += ["--max-model-len", str(config.rollout.max_context)]
    if config.trainer.lora.rank:
        rank = min(each for each in LORA_RANKS if each >= config.trainer.lora.rank)
        words += ["--enable-lora", "--max-lora-rank", str(rank), "--max-loras", "2"]
    return words


def main(config: str, *overrides: str) -> int:
    try:
        words = vllm_arguments(load_config(config, overrides))
    except SeatrialError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_code
    print(files("seatrial.deployments") / "vllm", *words, sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
