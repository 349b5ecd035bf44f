"""What each fork server imports before its first fork, and what a fork must then set up anew."""

import importlib
import logging
import sys
import warnings


def import_for_trainers():
    """Imports nothing of Seatrial's, so each trainer imports and runs all of the program's own code."""
    warnings.filterwarnings("ignore", "Triton is not supported")  # The server would print this among pytest's dots.
    import torch.distributed.checkpoint
    import torch.distributed.fsdp  # noqa: F401
    import transformers.models.auto.modeling_auto
    import transformers.models.auto.tokenization_auto
    import transformers.models.llama.modeling_llama
    import transformers.models.qwen3_5.modeling_qwen3_5  # noqa: F401


def import_for_commands():
    """Imports what `seatrial run` does, which includes Prefect and Harbor, but neither torch nor litellm."""
    for module in ("cli", "flows.check", "flows.evaluation", "flows.preview", "flows.run", "flows.support.calling"):
        importlib.import_module(f"seatrial.{module}")
    logging.root.handlers.clear()  # Prefect's handler. A command gets it only if it calls a flow.


def import_for_heavy_commands():
    """Adds what a driver imports for Cortex, and for the agents that use litellm."""
    from seatrial.agents.registry import agent_class

    import_for_commands()
    import_for_trainers()
    for agent in ("mini-swe-agent", "openhands", "terminus-2"):
        agent_class(agent)
    assert "snowflake.connector" not in sys.modules, "It reads SNOWFLAKE_HOME as it is imported."


IMPORTERS = {"trainers": import_for_trainers, "commands": import_for_commands, "heavy": import_for_heavy_commands}
"""The function of each server, by the server's name."""


def set_up_fork():
    """Call this once the fork has its proxy's environment."""
    if "torch" in sys.modules:  # As in separate processes, two ranks must not get the same random numbers by luck.
        sys.modules["numpy"].random.seed()
        sys.modules["torch"].seed()
    if "prefect" in sys.modules:
        _read_prefects_settings_again()


def _read_prefects_settings_again():
    """Prefect reads its variables as it is imported, and a command sets some of them just before that."""
    from prefect.context import refresh_global_settings_context
    from prefect.logging.configuration import setup_logging

    from seatrial.cli import launch

    set_variables = launch._configure_prefect

    def configure_prefect(console_level):
        set_variables(console_level)
        refresh_global_settings_context()
        setup_logging(incremental=False)

    launch._configure_prefect = configure_prefect
    refresh_global_settings_context()
