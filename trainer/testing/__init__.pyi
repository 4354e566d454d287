from . import tiny as tiny
from .conformance import (
    Conformance as Conformance,
    assert_same_bits as assert_same_bits,
    assert_same_gradient as assert_same_gradient,
    assert_same_start as assert_same_start,
)
from .running import build as build, curve as curve, load as load, rlk as rlk, said as said, train as train
