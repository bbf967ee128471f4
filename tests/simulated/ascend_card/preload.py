"""The card, and the imports that every engine pays for, made once for all forked processes."""

from importlib import import_module

from tests.simulated.ascend_card import device

device.install()
import_module("tests.support.preload")
device.use_generic_streams()
