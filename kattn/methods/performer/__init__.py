from kattn.methods.performer.method import Performer as Performer
