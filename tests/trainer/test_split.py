"""What is held out, and the order of the rest."""

import numpy as np
from slm_support import CHATS, TEXT, chat, read, write

from accumax.slm.data.split import Split


def trained(split):
    return split.indices(0, split.training, seed=0)


def test_each_epoch_visits_every_example_that_is_not_held_out(tmp_path):
    with read(write(tmp_path / "a.txt", TEXT), write(tmp_path / "b.jsonl", CHATS)) as corpus:
        split = Split.hold_out(corpus, 1000, unseen=False)
        epochs = np.reshape(split.indices(0, 2 * split.training, seed=0), (2, -1))
        for epoch in epochs:
            assert sorted([*epoch, *split.held_out]) == list(range(corpus.count(partial=False)))
        assert abs(np.corrcoef(epochs)[0, 1]) < 0.15


def leaks(corpus, split):
    """The held-out windows that a plain search finds in the training text."""
    training = set(trained(split))
    windows = (
        corpus.example(i).astype(np.uint8).tobytes() for i in range(corpus.count(partial=False))
    )
    text = b"".join(w[1:] if i in training else b"\xff" for i, w in enumerate(windows))
    return sum(corpus.example(i)[1:].astype(np.uint8).tobytes() in text for i in split.held_out)


def test_no_held_out_window_of_the_default_text_is_trained_on():
    with read(context=128) as corpus:
        plain, split = (Split.hold_out(corpus, 2**15, unseen=unseen) for unseen in (False, True))
        assert leaks(corpus, plain) > 30
        assert leaks(corpus, split) == 0 and len(split.held_out) > 90
        assert trained(split) == trained(plain)


def test_data_that_is_there_twice_has_its_copies_held_out_too(tmp_path):
    with read(write(tmp_path / "a.txt", TEXT * 2), context=64) as corpus:
        split = Split.hold_out(corpus, 2**15)
        assert leaks(corpus, split) == split.seen == 0 and len(split.held_out) == 31
    with read(write(tmp_path / "a.jsonl", CHATS * 3), context=64) as corpus:
        split = Split.hold_out(corpus, 2**15)
        held_out = {index % 40 for index in split.held_out}
        assert sorted(trained(split)) == [i for i in range(120) if i % 40 not in held_out]


def test_overlap_that_cannot_be_avoided_is_counted(tmp_path):
    with read(write(tmp_path / "a.jsonl", CHATS[:1] * 40)) as corpus:
        assert Split.hold_out(corpus, 2**15).seen == 2
        with read(write(tmp_path / "b.jsonl", [CHATS[0], {"messages": chat("a", "b")}])) as own:
            split = Split.beside(corpus, own)
            assert (split.training, len(split.held_out), split.seen) == (40, 2, 1)
