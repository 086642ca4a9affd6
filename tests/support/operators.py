"""Records the PyTorch operators that a call runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class OperatorRecorder(TorchDispatchMode):
    """Appends each operator's name to the list `names`, unless it only allocates or creates a view."""

    def __init__(self, names=None):
        super().__init__()
        self.names = [] if names is None else names

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.__name__:
            self.names.append(operator.__name__)
        return operator(*args, **(kwargs or {}))
