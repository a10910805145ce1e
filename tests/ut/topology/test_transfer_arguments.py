"""Plans save these flags, so they are spelled out here."""

import pytest

from hwplugin.topology.serving.roles import Role
from hwplugin.topology.serving.transfer import transfer_arguments, uses_host_buffer

PRODUCER = '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
CONSUMER = '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
IN_OUR_FORMAT = PRODUCER[:-1] + ', "kv_connector_extra_config": {"hwplugin_block_format": 1}}'
AS_ON_ASCEND = ["--block-size", "128", "--disable-hybrid-kv-cache-manager"]


@pytest.mark.parametrize(
    ("role", "backend", "peer", "words", "is_buffered"),
    [
        (Role.PREFILL, "cuda", "cuda", [PRODUCER], False),
        (Role.DECODE, "host", "host", [CONSUMER], True),
        (Role.DECODE, "ascend", "cuda", [CONSUMER], True),
        (Role.DECODE, "host", "ascend", [CONSUMER, *AS_ON_ASCEND], True),
        (Role.PREFILL, "cuda", "ascend", [IN_OUR_FORMAT, *AS_ON_ASCEND], True),
    ],
)
def test_the_flags_of_a_role(role, backend, peer, words, is_buffered):
    assert transfer_arguments(role, backend, peer) == ["--kv-transfer-config", *words]
    assert uses_host_buffer(backend, peer) == is_buffered
