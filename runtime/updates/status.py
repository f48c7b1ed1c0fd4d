"""What `status` says of updates."""

from ..buffer.buffer import Buffer
from ..messages import UpdateStatus
from ..versions.line import Line
from .workbench import Workbench


def stored_update_status(line: Line, buffer: Buffer) -> UpdateStatus:
    """As the state folder shows it, whichever process runs the update."""
    ledger, schema = line.ledger(), line.factory.schema
    batches = [entry.batch for entry in ledger.batches_set_aside], ledger.batches_put_back
    present = buffer.labels.existing_batches(batches[0])
    status = UpdateStatus(
        new_labels=buffer.labels.count_learnable_since(ledger.attempted_through, schema, batches[0]),
        last=ledger.last,
        waiting_labels=buffer.labels.count_learnable_since(ledger.labels_through(ledger.current), schema, *batches),
        set_aside=[entry for entry in ledger.batches_set_aside if entry.batch in present],
    )
    if Workbench(line).path.exists() and line.is_updating:
        status.state = "running"
        status.stage, status.seconds = Workbench(line).stage()
    return status
