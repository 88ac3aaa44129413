"""Which version a snapshot should start from, and which steps can be had at all."""

from collections.abc import Iterable

from pulsecast.protocol.context import Context
from pulsecast.protocol.history import NO_ORDER, History
from pulsecast.protocol.mirroring import Mirroring
from pulsecast.protocol.patches import Patches
from pulsecast.protocol.records import Order, Version

LATEST: Order = (1 << 62, 0)  # asks for one manifest, and none before it
LISTED_STEPS = 24


class Anchors:
    """The part of the core that knows which versions its sources hold whole."""

    def __init__(
        self, context: Context, history: History, patches: Patches, mirroring: Mirroring
    ) -> None:
        self.context = context
        self._history, self._patches, self._mirroring = history, patches, mirroring

    def names(self) -> set[bytes]:
        """Of the versions that a node which has not got there may yet start from, or end at."""
        context, target = self.context, self._mirroring.target
        names = {name for n in context.sources for name in (n.applied, *n.kept) if name}
        return names | {target.id} if target else names

    def learn(self) -> None:
        """Ask for the manifests of what sources have whole, which a stuck node may need."""
        history, is_pinned = self._history, self.context.settings.pin is not None
        target = self._mirroring.target
        for source in self.context.sources:
            names = [source.applied, *(source.kept if is_pinned or source.is_mirror else ())]
            for name in (*names, target.id if target and source.is_mirror else None):
                if name and name not in history.versions:
                    history.ask_for(name, LATEST, [source])
        if is_pinned and (recent := history.last_patches(history.newest)):
            previous = recent[-1].manifest.previous
            if previous and previous not in history.versions:
                holders = [n for n in self.context.neighbours.values() if n.pieces.get(previous)]
                holders += [n for n in self.context.neighbours.values() if previous in n.kept]
                is_far = len(recent) >= self.context.settings.keep_patches
                history.ask_for(previous, NO_ORDER, [] if is_far else holders)

    def after(self, reached: Order, unusable: set[bytes], may_share: bool) -> Version | None:
        """The latest that gets this node further than `reached`, and not past what it wants."""
        history, settings, sources = self._history, self.context.settings, self.context.sources
        names = [n.applied for n in sources] + [n.anchor for n in sources if n.blocks]
        names += [k for n in sources if n.is_mirror or settings.pin is not None for k in n.kept]
        known = [history.versions[n] for n in names if n and n in history.versions]
        better = [v for v in known if v.order > reached and v.id not in unusable]
        if settings.is_held:
            listed = self._mirroring.target
            if listed and listed.id not in history.versions:
                return None
            target = history.target
            leading = [v for v in better if target and self._leads_to(v, target)]
            is_to_come = history.goal is not None and (target is None or settings.pin is None)
            better = leading or (better if is_to_come else [])
        if not better:
            return None
        newest = max(better, key=lambda version: version.order)
        return self._shared(newest, better) if may_share else newest

    def in_mirror(self, besides: Version | None) -> Version | None:
        """Its latest other snapshot, however old, for when no other way is left."""
        mirror, versions = self.context.mirror, self._history.versions
        known = [versions[name] for name in (mirror.kept if mirror else ()) if name in versions]
        last = self._mirroring.target
        is_of_use = last is not None and last.order >= self._history.applied_order
        return next((v for v in reversed(known) if v is not besides and is_of_use), None)

    def steps(self, own: Iterable[Version]) -> list[int]:
        """All that the sources have whole, or have patches to from those or from `own`."""
        history, neighbours = self._history, self.context.neighbours.values()
        whole = {name for n in neighbours for name in (n.applied, *n.kept)}
        whole |= self._mirroring.entries.keys()
        whole.update(version.id for version in own)
        whole.discard(None)
        steps = {entry.step for entry in self._mirroring.entries.values()}
        for version in sorted(history.versions.values(), key=lambda v: v.order):
            if version.id in whole or (
                version.manifest.previous in whole and self.has_patch(version)
            ):
                whole.add(version.id)
                steps.add(version.manifest.step)
        return sorted(steps)

    def has_patch(self, version: Version) -> bool:
        """Whether its patch is here or on offer."""
        download = self._patches.downloads.get(version.id)
        is_here = download is not None and download.complete
        return is_here or any(n.pieces.get(version.id) for n in self.context.sources)

    def _leads_to(self, anchor: Version, target: Version) -> bool:
        entries, version = self._mirroring.entries, target
        while version.order > anchor.order:
            if version.id in entries and anchor.id in entries:
                return True
            previous = self._history.versions.get(version.manifest.previous or b"")
            if previous is None or not self.has_patch(version):
                return False
            version = previous
        return version.id == anchor.id

    def _shared(self, newest: Version, options: list[Version]) -> Version:
        """Joiners can trade blocks only from the later anchor on, so take an earlier joiner's."""
        anchors = {neighbour.anchor for neighbour in self.context.neighbours.values()}
        for version in sorted(options, key=lambda v: v.order):
            if version.id in anchors and version.manifest.layout == newest.manifest.layout:
                path, _ = self._history.path_from(version)
                cost = sum(step.manifest.patch_bytes for step in path)
                if newest in path and cost < newest.manifest.model_bytes / 20:
                    return version
        return newest


def listed(steps: list[int]) -> str:
    """With runs joined, and the middle left out of a long list."""
    runs: list[list[int]] = []
    for step in steps:
        if runs and step == runs[-1][-1] + 1:
            runs[-1].append(step)
        else:
            runs.append([step])
    parts = [", ".join(map(str, run)) if len(run) < 9 else f"{run[0]} to {run[-1]}" for run in runs]
    if len(parts) > LISTED_STEPS:
        parts[LISTED_STEPS // 2 : -LISTED_STEPS // 2] = ["..."]
    return ", ".join(parts) or "none"
