"""What several integrations share.

options.py        the options that a patched model stores
fallback.py       the warning or error for a model that runs unfused
models.py         finds the transformers model inside wrappers, and detects DeepSpeed ZeRO-3
forward.py        temporarily replaces a module's `forward`
trainer.py        detects `Trainer` settings that compute the loss outside the model
engine_hooks.py   checks the hooks of torchtitan and verl against the tested versions'
versions.py       rejects an old release of a library
"""
