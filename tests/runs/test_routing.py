"""The run folder keeps a sampler's experts for as long as an update may have to be repeated."""

from seatrial.runs.checkpoints import prune_checkpoints
from seatrial.training.batches import load_batch, training_examples
from tests.support.recorded import Recorded, played
from tests.support.routing import experts_of, odd_experts, routed_turn
from tests.support.training import ladders

PLAIN = [example.turns for example in ladders()[:2]]
GROUP = [played(reward, tuple(routed_turn(turn, 0) for turn in turns)) for reward, turns in enumerate(PLAIN)]


async def trained_turns(store, step):
    record, groups = await load_batch(store, step)
    return [turn for example in training_examples(groups, record.advantages) for turn in example.turns]


async def test_an_update_gets_the_experts_until_a_checkpoint_has_passed_it(tmp_path):
    store = Recorded(tmp_path)
    for _ in range(2):
        store.add_step(GROUP)
    store.add_eval(2, GROUP)
    store.checkpoint_path(1).mkdir(parents=True)
    prune_checkpoints(store, keep=1, keep_best=True)
    assert sorted(file.stem for file in (tmp_path / "routing").iterdir()) == ["d0000001-m00-a1", "d0000001-m01-a1"]
    earlier = await trained_turns(store, 1)
    later = await trained_turns(store, 2)
    assert earlier == later == [*PLAIN[0], *PLAIN[1]]
    assert not any(turn.routing for turn in earlier)
    assert [experts_of(turn) for turn in later] == [odd_experts(turn.path[:-1]).tobytes() for turn in later]


def test_an_episode_that_is_played_again_does_not_inherit_the_experts(tmp_path):
    store = Recorded(tmp_path)
    store.add_group("d0000000", GROUP[:1])
    store.add_group("d0000000", [played(1.0)])
    assert not list((tmp_path / "routing").iterdir())
