"""Reads the status of every server behind one name."""

import msgspec

from sidecar.cli.admin import Admin
from sidecar.errors import SidecarError
from sidecar.server.status_schema import ServerReport


def read_status(admin: Admin) -> ServerReport:
    try:
        return msgspec.convert(admin.call("GET", "/status"), ServerReport)
    except msgspec.ValidationError:
        raise SidecarError(f"{admin.address} is not the admin listener of this release of sidecar") from None


def read_fleet(admin: Admin) -> tuple[list[ServerReport], list[str]]:
    """Returns the reports, and why each other server gave none. A server with two addresses counts once."""
    reports, missing = admin.ask_all(read_status)
    return list({report.started_ns: report for report in reports.values()}.values()), missing
