"""The pipeline schedules, by name."""

from traincast.config.choices import ScheduleName
from traincast.strategies.schedules.classic import gpipe, interleaved, one_f_one_b
from traincast.strategies.schedules.schedule import Schedule
from traincast.strategies.schedules.zero_bubble import v_shape, zero_bubble_1p, zero_bubble_2p, zero_bubble_v

SCHEDULES: dict[ScheduleName, Schedule] = {
    "gpipe": Schedule(gpipe, in_two_phases=True),
    "1f1b": Schedule(one_f_one_b),
    "interleaved": Schedule(interleaved),
    "zb-1p": Schedule(zero_bubble_1p),
    # Its stages update their weights without waiting for one another, and check the gradients' norm afterwards.
    "zb-2p": Schedule(zero_bubble_2p, flushes=False),
    "zb-v": Schedule(zero_bubble_v, stage_of=v_shape),
}
