"""A loader's position as plain data, so that an interrupted run can go on."""
