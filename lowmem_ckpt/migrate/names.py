"""What is replaced, and where SpeechBrain 0.5 took `device`."""

PACKAGE = "lowmem_ckpt"
CHECKPOINTS = "speechbrain.utils.checkpoints"

# From SpeechBrain's full name to our public name.
REPLACED = {
    full_name: full_name.rpartition(".")[2]
    for full_name in (
        "speechbrain.Brain",
        "speechbrain.core.Brain",
        "speechbrain.utils.parameter_transfer.Pretrainer",
        f"{CHECKPOINTS}.Checkpointer",
        f"{CHECKPOINTS}.average_checkpoints",
        f"{CHECKPOINTS}.mark_as_loader",
        f"{CHECKPOINTS}.mark_as_saver",
        f"{CHECKPOINTS}.mark_as_transfer",
        f"{CHECKPOINTS}.register_checkpoint_hooks",
        f"{CHECKPOINTS}.torch_parameter_transfer",
        f"{CHECKPOINTS}.torch_recovery",
        f"{CHECKPOINTS}.torch_save",
    )
}

# How many arguments come before `device`, not counting `self`.
FUNCTIONS = {"average_checkpoints": 4, "torch_parameter_transfer": 2, "torch_recovery": 3}
METHODS = {"load_checkpoint": 1, "load_collected": 0, "recover_if_possible": 4}
LOAD_HOOK, TRANSFER_HOOK = 3, 2

# Arguments and attributes that hold a mapping to hooks.
HOOK_TABLES = {
    "DEFAULT_LOAD_HOOKS": LOAD_HOOK,
    "DEFAULT_TRANSFER_HOOKS": TRANSFER_HOOK,
    "custom_hooks": TRANSFER_HOOK,
    "custom_load_hooks": LOAD_HOOK,
}
# SpeechBrain's own load hooks, which some recipes call directly.
HOOK_METHODS = {"_load", "_recover", "_speechbrain_load", "load", "load_if_possible"}

AVERAGE_ON_CPU = "the average is now on the CPU: move it yourself if you need it on the device"


def public_name(full_name: str | None) -> str | None:
    """Our name for something that is imported from us, or that we replace."""
    package, _, name = (full_name or "").partition(".")
    return name if package == PACKAGE else REPLACED.get(full_name or "")
