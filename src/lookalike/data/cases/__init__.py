"""Cases of many images: joined files, DICOM series, volumes, loops and slides."""
