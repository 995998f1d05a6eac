"""Renders the pool upgrade of `plan --replace`."""

from dataclasses import asdict

from berth.base.text import counted, some
from berth.report.blocks import Document, Line, Section, Table, Tone
from berth.whatif.upgrade import Upgrade


def upgrade_section(upgrade: Upgrade, most: int) -> Section:
    """The steps after the first `most` are detail."""
    limits = f"max surge {upgrade.max_surge:,}, max unavailable {upgrade.max_unavailable:,}"
    title = f"Replacing {counted(upgrade.old_nodes, 'node')} with {upgrade.new_nodes:,} ({limits})"
    rows = [
        (f"{number:,}", some(step.added) or "-", some(step.drained), f"{step.evicted:,}", f"{step.waiting:,}")
        for number, step in enumerate(upgrade.steps, 1)
    ]
    tones: list[Tone] = [
        "bad" if upgrade.stalls_at in step.drained else "warning" if step.waiting else "plain" for step in upgrade.steps
    ]
    header = "step", "add", "drain", "pods", "pending"
    blocks: list[Line | Table] = [Table(header, rows, tones, most, "step")] if rows else []
    if upgrade.stalls_at:
        blocks.append(Line(f"It stalls at {upgrade.stalls_at}: {upgrade.message}", "bad"))
    return Section(title, [*blocks, Line(_spare_nodes(upgrade))])


def upgrade_document(upgrade: Upgrade) -> Document:
    return {
        "oldNodes": upgrade.old_nodes,
        "newNodes": upgrade.new_nodes,
        "maxSurge": upgrade.max_surge,
        "maxUnavailable": upgrade.max_unavailable,
        "finishes": upgrade.finishes,
        "replaced": upgrade.replaced,
        "stallsAt": upgrade.stalls_at,
        "message": upgrade.message,
        "spareNodes": upgrade.spare_nodes,
        "nodesNeeded": upgrade.nodes_needed,
        "steps": [asdict(step) for step in upgrade.steps],
    }


def _spare_nodes(upgrade: Upgrade) -> str:
    if upgrade.spare_nodes is None:
        return "No number of spare nodes was found with which it finishes and no pod waits."
    if not upgrade.spare_nodes:
        return "It needs no spare node."
    text = f"It needs {counted(upgrade.spare_nodes, 'spare node')}, so that no evicted pod waits for a node."
    if upgrade.nodes_needed != upgrade.new_nodes:
        text += f" The pool then ends with {upgrade.nodes_needed:,} nodes, not {upgrade.new_nodes:,}."
    return text
