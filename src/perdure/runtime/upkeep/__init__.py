"""Work on tasks that no worker holds: recovery, deadlines, children, schedules, exports and clean-up."""
