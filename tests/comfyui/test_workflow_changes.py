"""Whatever comes before or after the node, and whatever changes between runs, the picture is plain's."""

import random

import pytest
from changes import CHANGES, CLASHES, HOST, image_adapter
from hosting import FASTEST, ON_GPU, REPLAYED, TOLERANCE, Setup, assert_matches, error, load_unet


def tolerance(*names):
    """SAG thresholds an attention map, so in half precision rounding flips some pixels of its mask."""
    return 0.1 if ON_GPU and "sag" in names else TOLERANCE


@pytest.fixture(scope="module")
def plain():
    return Setup.of(load_unet())


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_a_compiled_run_and_its_removal(plain, name):
    change, fast = CHANGES[name], plain.compiled()
    untouched = fast.sample()
    changed = change.apply(fast)
    result = assert_matches(changed, change.apply(plain), change.paths, tolerance(name))
    unchanged = plain.but(steps=changed.steps).sample() if changed.steps != plain.steps else untouched
    assert result.shape != unchanged.shape or error(result, unchanged) > 2 * TOLERANCE, "the change does nothing"
    assert error(fast.sample(), untouched) < TOLERANCE
    assert fast.paths == {FASTEST}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.slow
def test_a_change_before_the_node_on_its_first_run(name):
    changed = CHANGES[name].apply(Setup.of(load_unet()))
    fast = changed.compiled()
    assert_matches(fast, changed, CHANGES[name].paths, tolerance(name))
    assert (HOST not in fast.paths) or fast.status.notes


def test_an_adapters_weight_is_never_frozen(plain):
    fast = plain.compiled()
    for weight in (0.2, 1.0):
        assert_matches(image_adapter(fast, weight), image_adapter(plain, weight), ["fused"])


def test_another_checkpoint_and_back(preparations):
    plain, other = Setup.of(load_unet()), Setup.of(load_unet("small-sd15@2"))
    assert_matches(plain.compiled(), plain, [REPLAYED])
    for setup in (other, plain):
        fast = setup.compiled()
        assert_matches(fast, setup, [REPLAYED])
        assert (fast.status.builds, len(preparations)) == (0, 2)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_random_sequences_of_workflows(seed):
    chooser, base = random.Random(seed), Setup.of(load_unet())
    for _ in range(6):
        names = chooser.sample(sorted(CHANGES), chooser.randint(0, 3))
        names = [name for name in names if CLASHES.get(name, set()).isdisjoint(names)]
        position = chooser.randint(0, len(names))
        plain, fast = base, base
        for name in names[:position]:
            plain = fast = CHANGES[name].apply(plain)
        fast = fast.compiled()
        for name in names[position:]:
            plain, fast = CHANGES[name].apply(plain), CHANGES[name].apply(fast)
        assert error(fast.sample(), plain.sample()) < 2 * tolerance(*names), (names, position)
        needs_host = any(HOST in CHANGES[name].paths for name in names)
        assert (HOST in fast.paths) == needs_host, (names, fast.status.line())
