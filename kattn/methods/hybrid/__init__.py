from kattn.methods.hybrid.method import Hybrid as Hybrid
