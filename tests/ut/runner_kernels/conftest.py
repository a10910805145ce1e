import pytest
from vllm.platforms import current_platform
from vllm.utils import torch_utils
from vllm.v1.worker.gpu import buffer_utils, structured_outputs


@pytest.fixture(autouse=True)
def _cpu_buffers(monkeypatch):
    """Has vLLM's state classes allocate plain CPU memory, whichever platform it detected."""
    monkeypatch.setattr(current_platform, "device_type", "cpu")
    monkeypatch.setattr(buffer_utils, "is_uva_available", lambda: False)
    monkeypatch.setattr(buffer_utils, "is_pin_memory_available", lambda: False)
    monkeypatch.setattr(torch_utils, "PIN_MEMORY", False)
    monkeypatch.setattr(structured_outputs, "PIN_MEMORY", False)
