"""The online solver, which learns each row once."""
