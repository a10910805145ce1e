"""The released path of `hwplugin.harness.isolation`."""

from hwplugin.harness.isolation import *  # noqa: F403
