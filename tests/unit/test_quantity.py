import random

import pytest
from kubernetes.utils import parse_quantity

from policy.model import quantity
from policy.model.fields import Malformed


def test_random_spellings_agree_with_the_official_client_and_survive_respelling():
    chance = random.Random(1)
    for _ in range(2000):
        number = f"{chance.randrange(10**5)}{chance.choice(['', '.5', '.125', '.001'])}"
        spelling = number + chance.choice(["", "m", "u", "k", "M", "G", "Ki", "Mi", "Gi", "Ti", "e3", "E-2"])
        amount = quantity.parse(spelling)
        assert amount == parse_quantity(spelling) * quantity.NANO
        assert [quantity.parse(quantity.format_amount(name, amount)) for name in ("cpu", "memory")] == [amount] * 2


def test_less_than_a_nano_rounds_up():
    assert quantity.parse("0.1n") == 1


@pytest.mark.parametrize("spelling", ["", "1K", "NaN", "1_0", "Infinity", "1e999999", "1 Gi", "1GB", "٣", "9" * 500])
def test_what_kubernetes_would_refuse_is_refused(spelling):
    with pytest.raises(Malformed, match="expected a quantity"):
        quantity.parse(spelling)
