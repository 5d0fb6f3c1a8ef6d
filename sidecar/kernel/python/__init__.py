"""The Python kernel. These names are the interface of both kernels, which must give the same results."""

# ruff: noqa: F401

from sidecar.kernel.python.bridge.forward import flatten_entries, write_entries
from sidecar.kernel.python.bridge.otlp import flatten_otlp, write_otlp
from sidecar.kernel.python.bridge.vector import flatten_vector, write_vector
from sidecar.kernel.python.condense.condenser import Condenser
from sidecar.kernel.python.condense.tokens import Tokenizer
from sidecar.kernel.python.formats.columns import pack_columns, pack_rows
from sidecar.kernel.python.formats.entries import has_metadata, pack_entries, read_entries, read_messages
from sidecar.kernel.python.formats.envelopes import envelope_of
from sidecar.kernel.python.formats.lines import read_lines
from sidecar.kernel.python.formats.protobufs import read_otlp, read_vector
from sidecar.kernel.python.keys.fingerprints import Fingerprinter
from sidecar.kernel.python.keys.keyer import Keyer
from sidecar.kernel.python.keys.table import Table
from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.records.gather import gather
from sidecar.kernel.python.records.groups import Groups
from sidecar.kernel.python.records.json_out import read_texts
from sidecar.kernel.python.text.masks import Masks, Pattern
from sidecar.kernel.python.text.recognizer import Recognizer
from sidecar.kernel.python.values.paths import member
from sidecar.kernel.python.values.walk import Splitter, skip
