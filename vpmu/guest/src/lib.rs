//! Reading a guest's memory from outside.
