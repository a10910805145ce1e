"""What every attention backend of ours has in common."""

from typing import ClassVar

from hwplugin.patch.registry import Registration


class RegisteredBackend:
    """Mixed in ahead of vLLM's backend class, whose getters it answers from three attributes."""

    registration: ClassVar[Registration]
    impl_class: ClassVar[type]
    builder_class: ClassVar[type]

    @classmethod
    def get_name(cls) -> str:
        return cls.registration.name

    @classmethod
    def get_impl_cls(cls) -> type:
        return cls.impl_class

    @classmethod
    def get_builder_cls(cls) -> type:
        return cls.builder_class
