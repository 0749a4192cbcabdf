from kattn.methods.refined.method import Refined as Refined
