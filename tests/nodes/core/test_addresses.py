import pytest

from flowprofile.nodes.core.addresses import Address, PortRangeError, parse_address


@pytest.mark.parametrize(
    ("text", "expected", "is_loopback"),
    [
        ("head:6379", Address("head", 6379), False),
        ("127.0.0.1:0", Address("127.0.0.1", 0), True),
        ("[::1]:65535", Address("::1", 65535), True),
        ("[fe80::1%eth0]:1", Address("fe80::1%eth0", 1), False),
    ],
)
def test_address_round_trips(text, expected, is_loopback):
    actual = parse_address(text)
    assert (actual, str(actual), actual.is_loopback) == (expected, text, is_loopback)


def test_defaults_and_wildcards_are_accepted_on_request():
    assert parse_address("", default_host="a", default_port=1) == ("a", 1)
    assert parse_address("b:0", default_host="a", default_port=1) == ("b", 0)
    assert parse_address("*:*", allow_wildcard=True) == ("*", 0)


@pytest.mark.parametrize("text", ["head", ":1", "*:1", "a:*", "::1:2", "a:1\n", "me:hunter2@a:1"])
def test_malformed_address_is_rejected_without_being_echoed(text):
    with pytest.raises(ValueError, match="the address") as caught:
        parse_address(text)
    assert text not in str(caught.value)


def test_port_out_of_range_has_its_own_error():
    with pytest.raises(PortRangeError, match="65536"):
        parse_address("a:65536")
