"""Cycle counting: finds periodic motion in a stream of thumbnails, and tracks its phase.

`cycle_counter` is the entry point. Its stages, in order:

    overlay         masks an on-screen clock
    change_gate     compensates exposure, and drops idle frames
    history         stores the remaining frames in a temporal pyramid
    scheduler       decides when to search which level, and accepts or rejects the result
    period_search   finds a period in one level, with `recurrence`, `harmonics` and `nuisance`
    phase_tracker   follows the phase from frame to frame

Terms:
    rhythm          periodic motion that has been detected
    pose            the appearance of the moving object at one phase
    idle interval   frames in which nothing changes; *active time* excludes them
    recurrence      a sample's match with the sample one period earlier
    mismatch        the normalized distance of such matches: 0 if exact, about 1 by chance
    evidence        the approximate log odds that recurrences are not due to chance
"""
