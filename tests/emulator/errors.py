"""What the emulator raises. Through torch_npu's C++, only the text of these survives."""


class ContractError(RuntimeError):
    """The call breaks a rule that Huawei documents."""


class NotEmulatedError(RuntimeError):
    """A card may accept the call, but the emulator cannot say what it would do."""

    def __init__(self, what):
        super().__init__(f"not emulated: {what}")
