"""Sites, in virtual time, so that every figure here is exact for its seed."""

import json

import pytest

from pulsecast.protocol import events
from pulsecast.protocol.actions import ServePiece
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.wire import messages
from pulsecast.sim import load_scenario, results, simulate
from pulsecast.sim.host import SimHost
from pulsecast.sim.regions import REGIONS
from pulsecast.sim.world import MBIT, World
from tests.fleet import error_line, run

FAR = ["us-west-2", "eu-central-1", "sa-east-1"]


def site(count, region, mbit=200, **more):
    return {
        "count": count,
        "regions": [region],
        "up_mbit": 1e4,
        "down_mbit": 1e4,
        "site_mbit": mbit,
        **more,
    }


def scenario(sites, **changes):
    fields = {"workers": sites, "patch_mb": 10, "model_mb": 100, "settle_s": 12}
    return load_scenario(
        "thin-links", fields | {k.replace("__", "."): v for k, v in changes.items()}
    )


def three(count=6, **changes):
    return simulate(scenario([site(count, region) for region in FAR], **changes))


def ran(world):
    world.run(lambda _: None)
    return results._summary(world)


def test_sites_of_any_size_are_found_and_each_gets_one_copy():
    sizes = [1, 2, 5, 24]
    world = World(
        scenario(
            [site(n, region) for n, region in zip(sizes, [*FAR, "ap-south-1"], strict=True)],
            settle_s=20,
        )
    )
    result = ran(world)
    for place in world.sites.values():
        cores = [host.core for host in world.workers if host.place.site is place]
        assert len({core.sites.name for core in cores}) == 1
        ranks = sorted(core.sites.rank for core in cores if core.sites.rank is not None)
        assert ranks == list(range(min(len(cores), 16)))
    assert len({host.core.sites.name for host in world.workers}) == 4
    assert [s.workers for s in result.sites] == sizes
    assert all(1 <= s.copies_in < 1.2 for s in result.sites)


def test_names_part_sites_that_round_trips_cannot():
    def copies(named):
        groups = [site(6, "eu-central-1", named_sites=named) for _ in range(3)]
        return simulate(scenario(groups)).site_copies

    assert copies(True) < 1.2 < 1.8 < copies(False)


def test_a_name_joins_members_that_are_far_apart():
    slow_inside = {"extra_rtt_ms": 8}
    named = simulate(scenario([site(6, r, named_sites=True, **slow_inside) for r in FAR]))
    unnamed = simulate(scenario([site(6, r, **slow_inside) for r in FAR]))
    assert named.site_copies < 1.3 < 2 < unnamed.site_copies


@pytest.mark.parametrize("overlap", [False, True])
def test_sites_pass_on_what_a_thin_origin_cannot_send(overlap):
    wide = three(patch_mb=30, overlap=overlap, codec="fast")
    thin = three(patch_mb=30, overlap=overlap, codec="fast", origin__up_mbit=50)
    assert wide.origin_copies == pytest.approx(3, abs=0.25)
    assert thin.origin_copies < 1.6
    assert max(wide.site_copies, thin.site_copies) < 1.3


def test_more_sites_than_the_origin_can_feed_help_each_other():
    spec = scenario(
        [site(2, REGIONS[n % 8], 100, site_rtt_ms=10) for n in range(16)],
        patch_mb=30,
        origin__up_mbit=500,
    )
    result = simulate(spec)
    assert result.last_s < 1.7 * result.bound_s  # from the origin alone it takes over 3 times
    assert max(s.copies_in for s in result.sites) < 1.3


def test_a_first_piece_is_spread_so_that_slow_start_costs_one_round_trip():
    spec = scenario([site(1, "ap-south-1")], patch_mb=25.6, network__slow_start_after_idle=True)
    world = World(spec)
    world.clock.at(spec.settle_s, world._begin)
    while not world.run_log.payload_bytes:
        world.clock.run_until(world.clock.now + 0.01)
    rtt_s = world.network.rtt_s(world.origin.place, world.hosts[1].place)
    assert world.clock.now - spec.settle_s < 1.7 * rtt_s  # on one connection it takes 2.5


THIN = {"patch_mb": 4, "versions": 4, "step_s": 12, "settle_s": 15}


def test_a_thin_origin_is_as_quick_with_every_later_patch():
    result = simulate(scenario([site(4, r, 10) for r in FAR], origin__up_mbit=10, **THIN))
    assert len(result.last_s_by_version) == 4
    assert max(result.last_s_by_version) == result.last_s < 1.7 * result.bound_s
    assert result.origin_copies < 1.4


def test_an_origin_learns_that_the_sites_links_were_the_limit():
    world = World(scenario([site(4, r, 10) for r in FAR], origin__up_mbit=100, **THIN))
    result, (*_, last) = ran(world), world.run_log.propagations.values()
    assert last.origin_bytes == pytest.approx(3 * result.patch_bytes, rel=0.1)


LATER = {"patch_mb": 30, "versions": 4, "step_s": 8, "settle_s": 15}


@pytest.mark.parametrize("seed", range(2))
def test_an_origin_behind_a_sites_link_does_not_settle_for_sending_alone(seed):
    groups = [site(2, FAR[0]), *(site(4, region) for region in ["ap-northeast-1", *FAR[1:]])]
    inside = {"origin__in_site": True, "origin__region": FAR[0]}
    result = simulate(scenario(groups, seed=seed, **inside, **LATER))
    assert min(result.last_s_by_version[1:]) < 2.3 * result.bound_s  # alone, it takes 3 times


def origin_copies(world):
    world.run(lambda _: None)
    _, *spreads = world.run_log.propagations.values()
    return [spread.origin_bytes / spread.version.manifest.patch_bytes for spread in spreads]


def test_an_origin_whose_uplink_shrinks_turns_to_partners():
    world = World(scenario([site(16, region) for region in FAR], **LATER))
    world.clock.at(20, lambda _: setattr(world.origin.place.up, "rate", 100 * MBIT))
    first, *_, last = origin_copies(world)
    assert last < 1.5 < 2.9 < first


def test_an_origin_that_many_sites_can_share_comes_to_send_alone():
    first, *_, last = origin_copies(
        World(scenario([site(4, r, 100) for r in REGIONS[:6]], **LATER))
    )
    assert first < 3 < 5 < last


def test_an_origin_that_fails_alone_does_not_try_again_soon():
    spec = scenario([site(8, r) for r in FAR], origin__up_mbit=300, **LATER | {"versions": 8})
    assert sum(copies > 1.9 for copies in origin_copies(World(spec))[1:]) == 1


def test_a_partner_that_passes_nothing_on_costs_a_short_delay():
    spec = scenario([site(4, region) for region in FAR], patch_mb=30, origin__up_mbit=200)
    world, ignored = World(spec), []
    world.clock.run_until(11)
    world.workers[0].core._on_message[messages.PassOn] = lambda _, order: ignored.append(order)
    result = ran(world)
    assert ignored
    assert result.last_s < 1.5 * simulate(spec).last_s


def test_a_gateway_that_offers_pieces_past_the_end_does_not_keep_the_origin_feeding():
    world = World(scenario([site(2, region) for region in FAR], patch_mb=30))

    def boast(_):
        core = world.origin.core
        assert core.seeding.waiting
        everything = messages.Holdings(core.history.applied.id, [core.history.newest.id])
        world.origin.handle(events.Received(world.workers[0].id, everything))

    world.clock.at(13.2, boast)
    ran(world)
    world.clock.run_until(world.clock.now + 2)
    assert not world.origin.core.seeding.waiting


def test_only_the_origin_can_have_pieces_passed_on():
    world = World(scenario([site(2, region) for region in FAR]))
    ran(world)
    core = world.workers[0].core
    origin = core.context.neighbours[world.origin.id]
    asker, to = [n for n in core.context.neighbours.values() if n is not origin][:2]
    order = messages.PassOn(core.history.newest.id, [0, 4000], to.id)
    for sender, served in ((asker, []), (origin, [(to.id, 0)])):
        world.clock.run_until(world.clock.now + 1)
        actions = core.handle(events.Received(sender.id, order), world.clock.now)
        assert [(a.peer, a.index) for a in actions if isinstance(a, ServePiece)] == served


def test_a_slow_site_does_not_hold_back_the_next_patch():
    groups = [site(3, FAR[0], 10), site(3, FAR[1]), site(3, FAR[2])]
    slow, *fast = simulate(scenario(groups, patch_mb=20, versions=2, step_s=4)).sites
    assert max(s.last_s for s in fast) < 3 < 16 < slow.last_s


def test_a_slow_sites_gateways_are_not_taken_for_dead_between_its_bursts():
    groups = [site(16, FAR[0], 10), site(2, FAR[1])]
    slow, _ = simulate(scenario(groups, patch_mb=30)).sites
    assert slow.copies_in < 1.15


def test_an_origin_inside_a_site_learns_to_spare_its_link():
    def sent(versions):
        groups = [site(10, region) for region in [*FAR, "ap-northeast-1"]]
        inside = {"origin__in_site": True, "origin__region": FAR[0], "patch_mb": 30}
        result = simulate(scenario(groups, versions=versions, step_s=20, **inside))
        return result.sites[0].bytes_out * versions / result.patch_bytes

    first = sent(1)
    assert first > 2.5
    assert (sent(3) - first) / 2 < 0.75 * first


@pytest.mark.parametrize("origin_mbit", [200, 1000])
def test_a_slow_site_does_not_hold_back_fast_ones(origin_mbit):
    fast, same = (
        [site(6, region) for region in FAR[1:]],
        {"origin__up_mbit": origin_mbit, "patch_mb": 30},
    )
    alone = simulate(scenario(fast, **same)).last_s
    *others, slow = simulate(scenario([*fast, site(6, FAR[0], 10)], **same)).sites
    assert max(s.last_s for s in others) < 1.25 * alone < slow.last_s / 4


def test_a_cold_site_takes_one_snapshot():
    cold = {"kind": "joiners", "count": 32, "new_site": True, "regions": ["ap-south-1"], "at_s": 3}
    result = three(12, model_mb=1000, faults=[cold])
    assert result.joiners.count == 32
    assert 1 <= round(result.sites[-1].snapshots_in, 3) <= 1.2


@pytest.mark.parametrize("origin_mbit", [200, 1000])
@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "deaths", "at_s": 0.5, "share": 0.2},
        {"kind": "liars", "share": 0.2},
        {"kind": "impostors", "share": 0.2, "at_s": -8},
    ],
    ids=lambda fault: fault["kind"],
)
def test_members_that_die_or_lie_cost_a_short_delay(fault, origin_mbit):
    same = {"patch_mb": 30, "settle_s": 15, "origin__up_mbit": origin_mbit}
    assert three(10, faults=[fault], **same).last_s < 2 * three(10, **same).last_s


def test_the_command_shows_each_site():
    command = "sim", "thin-links", "--workers", 8, "--set", "settle_s=8", "--set", "patch_mb=2"
    assert "copies in" in run(*command).stdout
    assert [s["workers"] for s in json.loads(run(*command, "--json").stdout)["sites"]] == [2] * 4
    assert "needs workers in us-east-1" in error_line(run(*command, "--set", "origin.in_site=true"))


def test_a_worker_that_reaches_only_the_origins_mates_still_gets_patches():
    groups = [site(3, "us-east-1"), site(1, "eu-central-1", 20)]
    edges = {"topology": "edges", "edges": [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3], [3, 4]]}
    world = World(scenario(groups, origin__in_site=True, versions=3, step_s=10, **edges))
    result = ran(world)
    assert world.hosts[3].core.links.told.is_spared
    assert result.sites[1].snapshots_in == 0
    assert result.last_s < 2.5 * result.bound_s


def test_a_mate_with_a_full_queue_cannot_stop_the_origin():
    world = World(scenario([site(2, "us-east-1")], versions=2, step_s=5))

    def flood(_):
        core = world.origin.core
        for mate in core.sites.mates:
            stuck = ServePiece(mate.id, core.history.newest, 0)
            core.uploads._pieces[mate].queued.extend([stuck] * core.context.settings.max_queued)

    world.clock.at(16.99, flood)
    assert ran(world).versions == 2


def test_a_crowd_gets_in_through_an_origin_that_is_full():
    world = World(scenario([site(200, FAR[0])], settle_s=5))
    world.origin.settings = Settings(max_links=30)
    world.clock.run_until(7)
    assert sum(bool(host.core.context.neighbours) for host in world.workers) > 190


def test_a_lone_worker_that_was_sent_away_returns_to_be_fed():
    world = World(scenario([site(1, FAR[2]), site(4, FAR[0]), site(4, FAR[1])], settle_s=20))
    world.clock.run_until(12)
    loner, origin = world.workers[0].core, world.origin.id
    loner.membership._leave(loner.context.neighbours[origin], "it is crowded")
    world.workers[0]._hang_up(origin)
    loner.context.actions.clear()
    loner.links.tick()
    assert origin in loner.links.needed
    world.clock.run_until(16)
    assert origin in loner.context.neighbours


@pytest.mark.parametrize("seed", range(2))
def test_small_sites_among_near_ones_do_not_stay_in_parts(seed):
    sizes = [14, 14, 14, 3, 3, 3, 2, 2, 2, 2]
    groups = [site(count, "eu-central-1", site_rtt_ms=10) for count in sizes]
    world = World(scenario(groups, settle_s=30, patch_mb=0.1, seed=seed))
    ran(world)
    assert len({host.core.sites.gateways[0].peer for host in world.workers}) == len(sizes)


def test_a_thin_origin_leaves_many_sites_to_each_other():
    fields = {"workers": 8, "workers.regions": ["us-east-1"], "network.local_rtt_ms": 100}
    fields |= {"origin.up_mbit": 10, "workers.up_mbit": 10, "workers.down_mbit": 1e4}
    fields |= {"model_mb": 16, "patch_mb": 4, "settle_s": 10, "network.slow_start_after_idle": True}
    result = simulate(load_scenario("geo-1000", fields))
    assert result.origin_copies < 1.3
    assert result.last_s < 1.6 * result.bound_s


@pytest.mark.parametrize("share", [0.6, 0.8, 0.9])
def test_what_a_gateway_passed_on_before_it_fell_silent_is_not_sent_again(monkeypatch, share):
    world, send = World(scenario([site(2, FAR[0])], patch_mb=30)), SimHost.send

    def unheard(host, peer, message):
        *_, spread = world.run_log.propagations.values()
        is_mute = spread.pieces.get(1, 0).bit_count() > share * spread.version.manifest.pieces
        if not (is_mute and host.number == 1 and peer == world.origin.id):
            send(host, peer, message)

    monkeypatch.setattr(SimHost, "send", unheard)
    assert ran(world).origin_copies < 1.1  # some were still on their way to it


@pytest.mark.parametrize("seed", [0, 2, 11])
def test_a_distant_site_of_one_worker_does_not_set_the_fleets_time(seed):
    sites = [(3, "us-west-2", 400), (8, "eu-central-1", 100), (9, "ap-south-1", 100)]
    sites += [(6, "ap-southeast-2", 250), (1, "sa-east-1", 100)]
    changes = {"patch_mb": 60, "versions": 2, "step_s": 20, "settle_s": 20, "seed": seed}
    result = simulate(scenario([site(*each) for each in sites], origin__up_mbit=600, **changes))
    assert result.last_s < 1.4 * result.bound_s
