"""Packed rows against the same examples, one a row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from slm_support import tiny_model

from accumax.slm import packing
from accumax.slm.model import Compute
from accumax.slm.packing import PADDING, Batch


def examples(lengths, opening=0, width=300):
    """Their first `opening` tokens are the same. After those, about half the targets count."""
    generator = np.random.default_rng(0)
    ids = generator.integers(0, 259, (len(lengths), width + 1), np.int32)
    ids[:, :opening], ids[:, opening] = 7, np.arange(len(lengths))
    places, ends = np.arange(width)[None], np.array(lengths)[:, None]
    counted = (generator.random(ids[:, 1:].shape) < 0.5) & (opening <= places) & (places < ends)
    return Batch(ids[:, :-1], ids[:, 1:], counted | (places == ends - 1))


@pytest.mark.parametrize(
    ("compute", "opening"),
    [
        (Compute(remat=True), 11),
        *(pytest.param(Compute(), opening, marks=pytest.mark.exhaustive) for opening in (0, 140)),
    ],
)
def test_the_loss_and_gradient_equal_the_unpacked_ones(compute, opening):
    llama = tiny_model(tie_word_embeddings=True)
    plain = examples([opening + n for n in (150, 31, 2, 160, 77, 90)] + [0], opening)
    rows = packing.pack(plain, [500])
    rows = jax.tree.map(lambda x: x[rows.counted.any(1)], rows)
    assert len(rows.inputs) == 2

    def unpacked(llama):
        return llama.token_losses(plain.inputs, plain.targets, compute).sum(where=plain.counted)

    def packed(llama):
        def row(part):
            inputs, targets, counted, layout = jax.tree.map(lambda x: x[None], part)
            return llama.token_losses(inputs, targets, compute, counted, layout).sum()

        return jax.lax.map(row, jax.tree.map(jnp.asarray, rows)).sum()

    found, wanted = (jax.jit(jax.value_and_grad(f))(llama) for f in (packed, unpacked))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert np.linalg.norm(a - b) < 1e-5 * np.linalg.norm(b)


@settings(max_examples=100)
@given(st.lists(st.integers(0, 60), min_size=1, max_size=12), st.integers(0, 20))
def test_each_target_stands_once_behind_its_own_inputs(lengths, opening):
    plain = examples(lengths, opening, 64)
    rows = packing.pack(plain, [64])
    wanted = [
        (*plain.inputs[i, : t + 1], plain.targets[i, t]) for i, t in np.argwhere(plain.counted)
    ]
    found = []
    for i, t in np.argwhere(rows.counted):
        positions, segments = (x[i, : t + 1] for x in rows.layout)
        seen = (segments == segments[t]) | (segments == packing.SHARED)
        assert positions[seen].tolist() == list(range(seen.sum()))
        found.append((*rows.inputs[i, : t + 1][seen], rows.targets[i, t]))
    assert sorted(found) == sorted(wanted)


def test_a_common_opening_stands_once_in_a_row():
    rows = packing.pack(examples([50, 60, 70], opening=30), [128])
    assert (rows.layout.segments != PADDING).sum(1).tolist() == [30 + 20 + 30 + 40, 0, 0]


def test_only_a_batch_with_a_long_example_gets_wide_rows():
    assert packing.row_widths(500, 300) == [512]
    assert packing.row_widths(448, 2048) == [448, 1024, 2048]
    assert (widths := packing.row_widths(64, 290)) == [64, 128, 320]
    assert packing.pack(examples([20, 64, 0]), widths).inputs.shape == (3, 64)
    assert packing.pack(examples([20, 65]), widths).inputs.shape == (2, 128)
