"""How much of a device's capacity a request takes."""

from policy.model import quantity
from policy.model.quantity import MILLI, NANO, Amounts
from policy.model.requests import Request
from policy.model.slices import Capacity, Device


def consumption(request: Request, device: Device, fractional_steps: bool = False) -> Amounts | None:
    """None if the device cannot serve the request even when idle. An exclusive device records nothing."""
    wanted = dict(request.capacity)
    if not wanted.keys() <= device.capacity.keys():
        return None
    if not device.shareable:
        return {} if all(amount <= device.capacity[name].value for name, amount in wanted.items()) else None
    consumed = {}
    for name, capacity in device.capacity.items():
        amount = _charge(wanted.get(name), capacity, MILLI if fractional_steps and capacity.fractional else NANO)
        if amount is None or amount > capacity.value:
            return None
        consumed[name] = amount
    return consumed


def _charge(wanted: int | None, capacity: Capacity, unit: int) -> int | None:
    if wanted is None:
        return capacity.value if capacity.default is None else capacity.default
    if capacity.valid_values:
        return next((value for value in capacity.valid_values if value >= wanted), None)
    if capacity.minimum is None:
        return wanted
    if wanted < capacity.minimum:
        wanted = capacity.minimum
    elif capacity.step:
        # Without DRAFractionalCapacityRange the unit is 1, so a step of 500m acts as 1.
        whole, minimum, step = (quantity.round_up(n, unit) for n in (wanted, capacity.minimum, capacity.step))
        wanted = minimum + quantity.round_up(whole - minimum, step)
    return wanted if capacity.maximum is None or wanted <= capacity.maximum else None
