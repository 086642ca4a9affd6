"""What the autograd Functions share. A record is a named tuple, which may nest others.

flatten.py                flattens records into tensors and other values, and back
function_utils.py         custom ops for torch.compile, saved state, and the wrapper of every backward
saved_tensor_hooks.py     restores layouts and version checks under saved-tensor hooks
version_check.py          names the argument in autograd's error about an in-place modification
recomputation.py          detects that checkpointing recomputes a forward on modified state
speculative_gradients.py  the Function of losses whose forward also writes the gradients
collectives.py            the collectives of the losses that take a `group`
vocab_parallel.py         prepares cross-entropy for classes that are sharded across ranks
"""
