"""The webhook's own certificate through its life, on a fake clock."""

from datetime import UTC, datetime, timedelta

import pytest

from extender.webhook.certificates import LIFETIME, OVERLAP, ca_bundle, renewed, to_serve

HOSTS, START = {"w.ns.svc"}, datetime(2030, 1, 1, tzinfo=UTC)


def test_a_new_one_is_trusted_before_it_is_served_and_the_old_until_it_expires():
    first = renewed({}, HOSTS, START)
    assert to_serve(first, HOSTS, START, trusted=b"").certificate == first["tls.crt"] == ca_bundle(first, HOSTS, START)
    assert renewed(first, HOSTS, START + timedelta(days=240)) is None

    now = START + timedelta(days=250)
    second = renewed(first, HOSTS, now)
    old, new, later = first["tls.crt"], second["tls.crt"], now + 2 * OVERLAP
    assert ca_bundle(second, HOSTS, now) == new + old
    served = [
        to_serve(second, HOSTS, *when).certificate for when in ((now, new + old), (later, old), (later, new + old))
    ]
    assert served == [old, old, new]
    assert ca_bundle(second, HOSTS, START + LIFETIME) == new


@pytest.mark.parametrize(
    ("change", "hosts", "days"),
    [
        ({"tls.crt": b"x"}, HOSTS, 0),
        ({"tls.key": renewed({}, HOSTS, START)["tls.key"]}, HOSTS, 0),
        ({}, {"other"}, 0),
        ({}, HOSTS, 400),
    ],
    ids=["damaged", "another-key", "another-name", "expired"],
)
def test_an_unusable_one_is_replaced(change, hosts, days):
    secret = renewed({}, HOSTS, START) | change
    assert sorted(renewed(secret, hosts, START + timedelta(days=days))) == ["tls.crt", "tls.key"]


@pytest.mark.parametrize("part", ["tls.crt", "tls.key"])
def test_a_second_block_that_is_cut_off_is_left_out(part):
    good = renewed({}, HOSTS, START)
    secret = good | {part: good[part] + good[part][:100]}
    secret = renewed(secret, HOSTS, START) or secret
    served = to_serve(secret, HOSTS, START, trusted=b"")
    assert [pem.count(b"BEGIN") for pem in (*served, ca_bundle(secret, HOSTS, START))] == [1, 1, 1]
