"""Reading files: images, DICOM, volumes, slides, masks and tables."""
