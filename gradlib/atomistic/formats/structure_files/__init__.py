"""The formats in which ASE's readers, left alone, may guess an element or drop atoms. Each module guards one."""
