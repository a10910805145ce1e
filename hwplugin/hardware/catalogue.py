"""Every backend's record."""

from collections.abc import Mapping
from types import MappingProxyType

from hwplugin.hardware import ascend, cuda, host
from hwplugin.hardware.records import Backend, BackendRecord

RECORDS: Mapping[Backend, BackendRecord] = MappingProxyType(
    {record.name: record for record in (cuda.RECORD, ascend.RECORD, host.RECORD)}
)
# It serves where no other backend finds a device.
FALLBACK = host.RECORD
PORTABLE = frozenset(name for name, record in RECORDS.items() if not record.has_vllms_kernels)
WITH_TRITON = frozenset(name for name, record in RECORDS.items() if record.runs_triton)


def record_of(backend: str) -> BackendRecord:
    return RECORDS[Backend(backend)]
