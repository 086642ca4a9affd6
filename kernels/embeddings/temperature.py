"""A temperature that is a tensor. The host cannot check its value without synchronizing with the device."""

from fusedloss.kernels.runtime.language import tl, triton


@triton.jit
def load_inverse_temperature(temperature_ptr: tl.tensor) -> tl.tensor:
    """Return `1 / temperature` in float32, or NaN unless the temperature is positive."""
    temperature = tl.load(temperature_ptr).to(tl.float32)
    return tl.where(temperature > 0, 1.0 / temperature, float("nan"))
