"""Turns a plan into outputs in a bucket: claim, stream and send, check, make them appear."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

from emacli.base.errors import UsageError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.engine.arithmetic import Tally
from emacli.engine.run import Engine
from emacli.engine.sinks.bucket import BucketSink
from emacli.engine.sinks.earlier import hand_over_objects
from emacli.engine.sinks.order import front_to_back
from emacli.formats.layout import OutputLayout
from emacli.formats.marker import MARKER, Listed
from emacli.formats.sidecars import parse_mapping
from emacli.plan.plan import Plan
from emacli.storage.locate import check_unchanged
from emacli.storage.remote import RemotePlace
from emacli.storage.sources import Source
from emacli.storage.spool import Spool
from emacli.storage.uploading import Upload

WINDOW = 32 << 20  # bytes, over all outputs, that may wait for the bytes between them
LEAST_WINDOW = 4 << 20


def upload(
    plan: Plan, targets: list[RemotePlace], inputs: Sequence[Source], force: bool, engine: Engine
) -> tuple[Tally, str]:
    """`targets` are where the plan's destinations lie."""
    if engine.team.size > 1:
        raise UsageError(
            f"{option('distributed', True)} cannot write to a bucket, such as {targets[0]}. Use one process, or write "
            "to a shared file system and upload from there"
        )
    for destination in plan.destinations:
        destination.check(force, inputs)
    window = max(LEAST_WINDOW, WINDOW // plan.outputs)
    with ExitStack() as stack:
        uploads = [
            stack.enter_context(Upload(target, [file.name for file in layout.files]))
            for target, layout in zip(targets, plan.layouts, strict=True)
        ]
        spool = stack.enter_context(closing(Spool(max(file.size for own in plan.layouts for file in own.files))))
        sink = BucketSink(plan, [own.objects for own in uploads], spool, window)
        try:
            with closing(sink.bands):
                result = engine.run(front_to_back(plan, window), sink)
            sink.finish()
            for own in uploads:
                own.prepare()
        except FileNotFoundError:  # a run that takes over deletes the parts
            for own in uploads:
                own.check_claim()
            raise
        check_unchanged(plan.sources)
        for destination, own in zip(plan.destinations, uploads, strict=True):
            own.check_claim()
            destination.check(force)
        for own, layout, crcs in zip(uploads, plan.layouts, sink.crcs(engine.team).tolist(), strict=True):
            _publish(own, layout, crcs, engine.notes)
    return result


def _publish(upload: Upload, layout: OutputLayout, crcs: list[int], notes: Notes) -> None:
    if not upload.is_folder:
        upload.publish()
        return
    text = b"".join(data for file in layout.files if file.name == MARKER for _, data in file.frame(crcs))
    new = Listed(parse_mapping(text or b"{}", MARKER))
    new.names |= upload.objects.keys() - {MARKER}
    upload.publish(*hand_over_objects(upload.target, new, upload.exchanging, notes), last=MARKER)
