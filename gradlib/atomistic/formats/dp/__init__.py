"""DeePMD's own model format (.dp and YAML), and its tree, which every model reader returns."""
