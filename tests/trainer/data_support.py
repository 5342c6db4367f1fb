"""Records in each kind of file, and what the trainer makes of them."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
from slm_support import BYTES, read


def table(records, delimiter=",", cell=json.dumps, name=str.upper):
    text = io.StringIO()
    rows = [[v if isinstance(v, str) else cell(v) for v in r.values()] for r in records]
    csv.writer(text, delimiter=delimiter).writerows([map(name, records[0]), *rows])
    return text.getvalue()


def parquet(records, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, **options)
    return file.getvalue()


def digests(*paths, **options):
    with read(*paths, context=80, **options) as corpus:
        assert corpus.tokens
        return corpus.token_digest, corpus.content_digest


def learnt(path, **options):
    with read(path, context=400, **options) as corpus:
        examples = map(corpus.example, range(corpus.conversations))
        return [BYTES.decode(tokens[tokens >= 0]).split("<|im_end|>")[:-1] for tokens in examples]
