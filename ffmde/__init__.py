"""FF-MDE: RT-DETR with BBDES, AIFITSSA, the MFFN neck (CEM and LOHCS) and AtUP."""
