"""Every in-place call: list both sides, pair them into a plan, check it, and write.

Throughout, `ours` names the target's side and `theirs` the source's. A saver or a loader is a
module that has code of its own for `state_dict` or for `load_state_dict`. A manager is a module,
such as FSDP2's, that must be told before its parameters are written.
"""
