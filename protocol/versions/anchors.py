"""Which version a snapshot should start from, and which steps can be had at all."""

from collections.abc import Iterable

from pulsecast.protocol.context import ALL, NEVER, Context, Neighbour
from pulsecast.protocol.exchange.carrying import Carrying
from pulsecast.protocol.exchange.mirroring import Mirroring
from pulsecast.protocol.exchange.patches import Patches
from pulsecast.protocol.exchange.snapshot import Way
from pulsecast.protocol.history import NO_ORDER, History
from pulsecast.protocol.wire.records import Order, Version

LATEST: Order = (1 << 62, 0)  # asks for one manifest, and none before it
LISTED_STEPS = 24


class Anchors:
    """The part of the core that knows which versions its sources hold whole."""

    def __init__(
        self,
        context: Context,
        history: History,
        patches: Patches,
        mirroring: Mirroring,
        carrying: Carrying,
    ) -> None:
        self.context, self._carrying = context, carrying
        self._has_tried_difference = False  # since it was up to date
        self._history, self._patches, self._mirroring = history, patches, mirroring
        self._walked_to = NO_ORDER  # every recent version up to this has been seen
        self._unsure_since = NEVER
        self._tried: set[bytes] = set()  # the mirror's snapshots, since it was up to date

    def names(self) -> set[bytes]:
        """Of the versions that a node which has not got there may yet start from, or end at."""
        context, target = self.context, self._mirroring.target
        names = {name for n in context.sources for name in (n.applied, *n.kept) if name}
        return names | {target.id} if target else names

    def learn(self) -> None:
        """Ask for the manifests of what sources have whole, which a stuck node may need."""
        history, skips = self._history, self.context.settings.skips_steps
        target = self._mirroring.target
        for source in self.context.sources:
            names = [source.applied, *(source.kept if skips or source.is_mirror else ())]
            for name in (*names, target.id if target and source.is_mirror else None):
                if name and name not in history.versions:
                    history.ask_for(name, LATEST, [source])
        if skips and history.newest:
            self._walk_back(history.newest)

    def caught_up(self) -> None:
        self._tried.clear()
        self._has_tried_difference = False

    def after(self, reached: Order, unusable: set[bytes], is_first: bool) -> Version | None:
        """The latest that gets this node further than `reached`, and not past what it wants.

        It `is_first` unless it would replace another.
        """
        history, settings, sources = self._history, self.context.settings, self.context.sources
        names = [n.applied for n in sources if not self._is_dead_end(n)]
        names += [n.anchor for n in sources if n.blocks]
        names += [k for n in sources if n.is_mirror or settings.skips_steps for k in n.kept]
        known = [history.versions[n] for n in names if n and n in history.versions]
        better = [v for v in known if v.order > reached and v.id not in unusable]
        if history.applied and self._carrying.is_among_parts:  # patches may yet be carried to it
            better = [version for version in better if self._is_covered(version)]
        better = better if is_first else [v for v in better if v.id not in self._tried]
        if settings.skips_steps and better:
            target = history.target
            leading = [v for v in better if target and self._leads_to(v, target)]
            is_to_come = history.goal is not None and (target is None or not settings.is_pinned)
            better = leading or (better if is_to_come else [])
            better = [] if self._may_yet_learn(has_a_way=bool(leading)) else better
        if not better:
            return None
        newest = max(better, key=lambda version: version.order)
        return self._shared(newest, better) if is_first else newest

    def short_cut(self, applied: Version) -> Version | None:
        """The mirror's last snapshot, if the patches up to it would cost more."""
        mirror = self.context.mirror
        last = self._history.versions.get(mirror.kept[-1]) if mirror and mirror.kept else None
        if last is None or last.order <= applied.order or last.id in self._tried:
            return None
        entries, downloads = self._mirroring.entries.values(), self._patches.downloads
        on_the_way = (e for e in entries if applied.order < e.order <= last.order)
        lacking = (e for e in on_the_way if not (e.id in downloads and downloads[e.id].complete))
        if sum(entry.patch_bytes for entry in lacking) <= last.manifest.model_bytes:
            return None
        self._tried.add(last.id)
        return last

    def base_for(self, anchor: Version) -> Version | None:
        """This node's own version, if a neighbour could send that one as differences from it."""
        own, neighbours = self._history.applied, self.context.neighbours.values()
        if own is None or own is anchor or own.manifest.layout != anchor.manifest.layout:
            return None
        return own if any(n.oldest and n.oldest <= own.order for n in neighbours) else None

    def by_difference(self, path: list[Version]) -> tuple[Version, Way] | None:
        """A version to try for as one difference, in place of the many patches that lead to it."""
        history, settings = self._history, self.context.settings
        if len(path) < settings.many_patches or settings.is_selective or self._has_tried_difference:
            return None
        neighbours = self.context.neighbours.values()
        held = {n.applied for n in neighbours}
        while path and path[-1].id not in held:
            path = path[:-1]
        sizes = [v.manifest.patch_bytes for v in path if not self._patches.of(v).complete]
        if len(sizes) < settings.many_patches or sum(sizes) < settings.long_chain_bytes:
            return None
        base = self.base_for(path[-1])
        if not (base or (history.has_seed and any(n.has_seed for n in neighbours))):
            return None
        self._has_tried_difference = True
        return path[-1], Way(base=base, chain_bytes=sum(sizes))

    def in_mirror(self, besides: Version | None) -> Version | None:
        """Another of its snapshots, however old, for when no other way is left; each only once."""
        mirror, last = self.context.mirror, self._mirroring.target
        if mirror is None or last is None or last.order < self._history.applied_order:
            return None
        for version in filter(None, map(self._history.versions.get, reversed(mirror.kept))):
            if version is not besides and version.id not in self._tried:
                self._tried.update(each.id for each in (version, besides) if each)
                return version
        return None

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

    def _walk_back(self, newest: Version) -> None:
        """The step that is wanted may be among those that neighbours still have patches of."""
        versions, version = self._history.versions, newest
        for _ in range(self.context.settings.keep_patches):
            if (previous := version.manifest.previous) is None or version.order <= self._walked_to:
                break
            if previous not in versions:
                neighbours = self.context.neighbours.values()
                holders = [n for n in neighbours if n.pieces.get(previous) or previous in n.kept]
                self._history.ask_for(previous, self._walked_to, holders)
                return
            version = versions[previous]
        self._walked_to = newest.order

    def _may_yet_learn(self, has_a_way: bool) -> bool:
        """Whether to wait a moment for manifests that could show a step, or a way to one."""
        listed, target, now = self._mirroring.target, self._history.target, self.context.now
        is_better = listed is not None and (target is None or listed.order > target.order)
        is_unsure = is_better or not has_a_way
        self._unsure_since = min(self._unsure_since, now) if is_unsure else NEVER
        return is_unsure and now < self._unsure_since + self.context.settings.chain_wait_s

    def _is_covered(self, anchor: Version) -> bool:
        """Whether the sources have, between them, all of it that this node is known to need."""
        manifest, needed = anchor.manifest, self._carrying.aim[0]
        if needed != ALL and manifest.layout != self._carrying.layout:
            return True
        lacking = (1 << manifest.blocks) - 1 & needed & ~self._mirroring.blocks_of(anchor.id)
        for n in self.context.neighbours.values():
            if anchor.id in n.kept or self._history.order_of(n.applied) >= anchor.order:
                lacking &= ~n.holds(manifest.layout)
        return not lacking

    def _is_dead_end(self, source: Neighbour) -> bool:
        """Whether it is pinned so far back that a neighbour yet to be met is worth waiting for."""
        context, goal = self.context, self._history.goal
        version = self._history.versions.get(source.applied or b"")
        is_new = context.now < source.since + 2 * context.settings.chain_wait_s
        if not (source.is_selective and is_new and version and goal):
            return False
        return not self._leads_to(version, goal)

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
