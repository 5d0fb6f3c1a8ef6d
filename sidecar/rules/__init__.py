"""The rules. To add one, write its file and list its options here."""

from sidecar.rules.aggregate import Aggregate
from sidecar.rules.copy import Copy
from sidecar.rules.deduplicate import Deduplicate
from sidecar.rules.fingerprint import Fingerprint
from sidecar.rules.remove import Remove

AnyRule = Deduplicate | Aggregate | Fingerprint | Copy | Remove
